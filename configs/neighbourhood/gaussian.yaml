kind: gaussian
width: 0.5
schedule: exponential
gamma: null
