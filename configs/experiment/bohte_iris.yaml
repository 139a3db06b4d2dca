# @package _global_
# The experiment of Bohte, La Poutré and Kok (2002): Iris, winner-takes-all, one pattern at a time.
# The fields, delays and window are this project's defaults, not the paper's.
defaults:
  - override /dataset: iris
  - override /learning: published
  - override /neighbourhood: winner

batch_size: 1
