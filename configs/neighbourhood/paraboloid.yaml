defaults:
  - gaussian
  - _self_

kind: paraboloid
