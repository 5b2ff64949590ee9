"""Importing this makes a few runs count as hot, so that the scripts of tests can be short."""

import dataclasses
import math

from ostinato.replay import policy

policy.AUTO = dataclasses.replace(
    policy.AUTO, hot_runs=3, cold_runs=3, cold_operators=0, allowance=math.inf
)
