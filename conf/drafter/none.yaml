# Plain decoding.
