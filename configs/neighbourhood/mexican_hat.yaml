defaults:
  - gaussian
  - _self_

kind: mexican_hat
