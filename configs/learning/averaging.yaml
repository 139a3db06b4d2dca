kind: averaging
rate: 1.0
rate_decay: 0.99
alpha: -4.35
beta: 0.2
nu: 5.0
