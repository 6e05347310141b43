"""Turns fx nodes into operator records, asks the builders about each, and groups the accepted ones."""

from vkdelegate.partitioner.blocklist import Blocklist
from vkdelegate.partitioner.grouping import tag_partitions
from vkdelegate.partitioner.records import Recorder
from vkdelegate.partitioner.report import Fallback, Report
from vkdelegate.partitioner.verdicts import judge

__all__ = ["Blocklist", "Fallback", "Recorder", "Report", "judge", "tag_partitions"]
