"""Read Ray's dashboard through the calls that its own pages make."""

import httpx

# With these, a cluster's dashboard shows a change within seconds.
QUICK_REFRESH = {
    "REPORTER_UPDATE_INTERVAL_MS": "2000",
    "RAY_DASHBOARD_STATS_UPDATING_INTERVAL": "1",
    "NODE_STATS_UPDATE_INTERVAL_SECONDS": "2",
    "RAY_DASHBOARD_NO_CACHE": "1",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "1",
}


class RayDashboard:
    def __init__(self, url, token=None):
        self._url, self._headers = url.rstrip("/"), {"Authorization": f"Bearer {token}"} if token else {}

    @classmethod
    def of(cls, cluster):
        return cls(cluster.dashboard_url, (cluster.home / "default" / "dashboard.token").read_text())

    def get(self, path, **query):
        return httpx.get(f"{self._url}/{path}", params=query, headers=self._headers, timeout=120)

    def actors(self):
        """Return the rows of the page Actors that are alive, by process id."""
        actors = self.get("logical/actors").json()["data"]["actors"].values()
        return {actor["pid"]: actor for actor in actors if actor["state"] == "ALIVE"}

    def titles(self):
        """Return the names of the processes on the page Cluster, by process id."""
        processes = self.get(f"nodes/{self._node_id()}").json()["data"]["detail"].get("workers", [])
        return {process["pid"]: process["cmdline"][0] for process in processes if process["cmdline"]}

    def events(self):
        """Return the messages on the page Overview."""
        return [event["message"] for event in self.get("events").json()["data"]["events"].get("global", [])]

    def file(self, name):
        """Return a file of the page Logs, or nothing if there is none."""
        answer = self.get("api/v0/logs/file", node_id=self._node_id(), filename=name, lines=-1)
        return answer.text if answer.is_success else ""

    def _node_id(self):
        [node] = self.get("api/v0/nodes").json()["data"]["result"]["result"]
        return node["node_id"]
