"""`--tune` on a GPU: times candidate schedules inside a run of the whole plan."""
