# Sizes follow the device and its free memory.
