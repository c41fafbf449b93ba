"""The driver: it joins the planner, the cluster and the store."""
