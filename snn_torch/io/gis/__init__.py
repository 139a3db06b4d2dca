"""Geospatial formats other than GeoTIFF. GDAL reads the rasters, and their outputs are GeoTIFFs."""
