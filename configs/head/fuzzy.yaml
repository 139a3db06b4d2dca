kind: fuzzy
fuzzifier: 2.0
