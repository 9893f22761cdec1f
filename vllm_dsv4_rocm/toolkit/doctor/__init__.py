"""The checks behind `dsv4-rocm doctor`."""
