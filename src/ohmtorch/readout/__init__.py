"""The analog matrix-vector multiplication: input scaling, DAC, array non-idealities and ADC."""
