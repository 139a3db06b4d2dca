"""DICOM, NRRD and MetaImage. SimpleITK reads them, and their outputs are NIfTI files."""
