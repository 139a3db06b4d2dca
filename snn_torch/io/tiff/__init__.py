"""Plain TIFF, GeoTIFF, ImageJ and OME-TIFF."""
