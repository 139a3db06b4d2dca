defaults:
  - default
  - _self_

n_init: 16
max_epochs: 150
tol: 0.0001
