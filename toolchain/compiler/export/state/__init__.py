"""What a call changes in its module: assignments that tc keeps, and checks for those that export loses."""
