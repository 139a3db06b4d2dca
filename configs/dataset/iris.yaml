name: iris
clusters: 3
