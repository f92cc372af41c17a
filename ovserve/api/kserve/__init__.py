"""KServe v2: tensors, their two wire forms, and the dialect in which they carry text."""
