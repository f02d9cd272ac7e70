"""From a graph to an object: scanning, cutting, trust and limits, substitutes, and `dtype`."""
