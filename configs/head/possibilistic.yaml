kind: possibilistic
fuzzifier: 2.0
reject: 0.0
