"""A convolution as its Fourier symbols: one matrix for each frequency."""
