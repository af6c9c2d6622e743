"""What GitHub Actions ran: whose fault each failure is, what it waited for, and what it cost."""
