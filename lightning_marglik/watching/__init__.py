"""What the tuner learns by watching training: a sample, the data set's size, the loss's scale."""
