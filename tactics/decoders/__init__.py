"""From a library's ``sub_tactic`` to the geometry that the predictor reads.

A decoder never raises. A form that it does not know gives the empty geometry, which the search
always measures.
"""
