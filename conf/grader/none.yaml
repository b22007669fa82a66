# No grades.
kind: none
