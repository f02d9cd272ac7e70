"""The functions that stored pickles name. Their paths, names and signatures never change."""
