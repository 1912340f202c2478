"""Work that starts on a timer: cron lines, intervals and heartbeats."""
