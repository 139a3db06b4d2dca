n_init: auto
max_epochs: 50
tol: 0.001
enable_progress_bar: true
devices: 1
