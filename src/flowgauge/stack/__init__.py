"""The Grafana stack: its configuration, its downloads and its supervisor."""
