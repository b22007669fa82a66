# Plain decoding.
kind: none
