"""A real Prometheus that scrapes servers and has the shipped rules."""

import json
import math
import time
from pathlib import Path

import requests
from servers import LOGS, PATIENCE_SECONDS, PORTS, Process, eventually

DEPLOY = Path(__file__).parents[2] / "deploy"


class Prometheus(Process):
    def __init__(self, *servers):
        port = next(PORTS)
        super().__init__("prometheus", port, [])
        targets = [f"127.0.0.1:{server.port}" for server in servers]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "500ms"},
            "rule_files": [str(DEPLOY / "alerts.yaml")],
            "scrape_configs": [{"job_name": "vllm", "static_configs": [{"targets": targets}]}],
        }
        (LOGS / "prometheus.yaml").write_text(json.dumps(config))
        self.command = [
            "prometheus",
            "--config.file=prometheus.yaml",
            f"--web.listen-address=127.0.0.1:{port}",
        ]
        self.servers, self.started_at = servers, time.time()

    def healthy(self):
        try:
            return requests.get(f"{self.url}/-/ready", timeout=PATIENCE_SECONDS).ok
        except requests.ConnectionError:
            return False

    def get(self, path, **params):
        response = requests.get(f"{self.url}/api/v1/{path}", params, timeout=PATIENCE_SECONDS)
        assert response.ok, response.text
        return response.json()["data"]

    def peak(self, query):
        """The largest number that a graph of `query` shows, if it shows any."""
        span = {"start": self.started_at, "end": time.time(), "step": 1}
        lines = self.get("query_range", query=query, **span)["result"]
        values = (float(value) for line in lines for _, value in line["values"])
        return max(filter(math.isfinite, values), default=math.nan)

    def catch_up(self):
        """Waits until it has scraped every live server anew, and evaluated its rules since."""
        scraped = f"timestamp(up) > {time.time()} and up == 1"
        live = sum(server in Process.live for server in self.servers)
        eventually(lambda: len(self.get("query", query=scraped)["result"]), live)
        evaluations = set()

        def count_evaluations():
            evaluations.add(self.get("rules")["groups"][0]["lastEvaluation"])
            return min(len(evaluations), 3)

        eventually(count_evaluations, 3)

    def alerts(self):
        rules = [rule for group in self.get("rules")["groups"] for rule in group["rules"]]
        assert not [rule for rule in rules if rule["health"] == "err"]
        return {rule["name"] for rule in rules if rule["type"] == "alerting"}

    def raised(self):
        """The name and state of every alert that has ever been pending or firing."""
        series = self.get("series", **{"match[]": "ALERTS"})
        return {(each["alertname"], each["alertstate"]) for each in series}
