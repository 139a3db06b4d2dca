name: wine
clusters: 3
