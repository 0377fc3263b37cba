"""Fits device models to measured pulse responses.

Reading a file (`traces.read_traces`) uses these modules, in this order:

- `sheets`: the text of each cell of a CSV file or a workbook.
- `columns`, `quantities`: the header, the columns, and their numbers and units.
- `roles`, `contents`: the meaning of each column, from its name and from its cells.
- `runs`, `pulses`, `responses`, `devices`: the pulses, the reads and the rows of each device.

Fitting (`ranking.fit_device`) uses the others. A law is a device class, that is, a formula for the
step size as a function of the weight. `candidates` lists the laws and their parameters,
`likelihood` fits one device with a Kalman filter, and `population` fits all devices jointly.
"""
