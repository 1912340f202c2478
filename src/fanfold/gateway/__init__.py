"""The gateway: long-lived agents that answer chat and HTTP messages and run on schedules."""
