"""What a call changes in its module: the assignments that tc keeps, and the checks for those that export loses.

There are two checks, as neither sees all that the other does. `eager_check` runs the module, so it finds state of any
kind, but only when tc does the export, and only if the state shows within a few calls. `source_check` reads the model's
source, so it serves for programs that were exported elsewhere too, but finds only a tensor attribute that is assigned.
"""
