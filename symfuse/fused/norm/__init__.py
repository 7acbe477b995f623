"""The fused norms: a reduction, the residual, RMSNorm and quantisation."""
