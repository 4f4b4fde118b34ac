"""Where rows lie: scaling, warping, distances, kernels and k-means."""
