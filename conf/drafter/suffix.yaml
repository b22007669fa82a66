# Continues a sequence as its own text and other outputs have continued before.
