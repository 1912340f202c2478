"""A team: a lead and named teammates who share a task list, mail and decisions."""
