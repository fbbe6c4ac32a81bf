"""The measurements behind `moesaic run`, `bench` and `doctor`. Private: the command is the interface.

shapes      the sizes of the layers, and `formats` their number formats
routing     how tokens choose their experts
workload    a layer's weights, and an endless supply of calls to it
blocks      the same for a whole block, with its router and shared experts
rotation    how many copies of the weights keep the caches cold
timing      the median time of a sequence of calls
contenders  what is timed: our layer, and torch's
peers       other libraries' layers, in the same run
trial       times and checks any of them, on the same calls
costs       a call's time on the host, and its memory
floor       the time that no layer can beat
accuracy    the timed output against the `formulas`
recorded    other libraries' times, from an earlier run
measure     all of those, for one batch size, and `measure_block` for a whole block
startup     the way to the first result, in a new process that runs `first_result`
cliffs      where the time does not follow the batch size
report      the results, and their JSON
display     the same for a person, and `plot` as a picture
self_test   an engine on a device, against the `formulas` on the CPU
"""
