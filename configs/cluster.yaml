defaults:
  - common
  - encoder: default
  - learning: averaging
  - neighbourhood: gaussian
  - head: fuzzy
  - trainer: default
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model: null
legend: null
joint: false
match_brightness: auto
bias_correction: false
save_model: true
min_region: 1
memberships: false
confidence: false
objects: false
polygons: false
label_nodata: auto
format: csv

hydra:
  help:
    header: |-
      Usage: snn-cluster FILE or DIRECTORY ... [NAME=VALUE ...]

      Labels photos, TIFF and GeoTIFF, NIfTI, tables and arrays, with a saved model or a new fit.
      Example: snn-cluster photos/ model=outputs/run1/model.pt output=labelled
