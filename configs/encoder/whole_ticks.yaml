# The chapter's whole-number spike times. Too coarse for many close clusters.
defaults:
  - default
  - _self_

tick: 1.0
