"""From a graph to an object: unpicklers, trust and limits, and substitutes."""
