defaults:
  - common
  - dataset: images
  - encoder: default
  - learning: averaging
  - neighbourhood: gaussian
  - head: fuzzy
  - trainer: default
  - _self_
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

clusters: ${dataset.clusters}
resume: null

hydra:
  help:
    header: |-
      Usage: snn-train [FILE or DIRECTORY ...] [NAME=VALUE ...]

      Trains one model on photos, TIFF and GeoTIFF, NIfTI, tables or arrays; with no files, on a sample dataset.
      Example: snn-train photos/ clusters=5 output=outputs/run1
