# A photo that ships with scikit-learn: china or flower.
name: china
clusters: 8
