"""An own machine as a runner of GitHub Actions: setting it up, its service, and its health reports."""
