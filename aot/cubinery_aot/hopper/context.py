"""What every part of the kernel knows about the thread that runs it."""

from __future__ import annotations

import cutlass
from cutlass import Int32, cute

from cubinery_aot.hopper.control import divide
from cubinery_aot.hopper.geometry import Geometry
from cubinery_aot.hopper.parameters import Parameters


class Context:
    def __init__(self, geometry: Geometry, parameters: Parameters) -> None:
        self.g = g = geometry
        self.p = parameters
        # Without the broadcast, the assembler derives this address anew, from a slow special register, at each use.
        self.smem = Int32(cute.arch.make_warp_uniform(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()))
        thread = Int32(cute.arch.thread_idx()[0])
        self.lane = thread & 31
        #: Within the warpgroup.
        self.thread = thread & 127
        warp = Int32(cute.arch.make_warp_uniform(thread >> 5))
        self.warp = warp & 3
        #: The consumers' warpgroups count from 0; the producers' is -1.
        self.consumer = (warp >> 2) - 1
        #: Which of the two pingpong warpgroups this is, and its place among the warpgroups that share a tile.
        self.turn = self.consumer if g.turns > 1 else Int32(0)
        self.warpgroup_m = self.consumer if g.tile_warpgroups > 1 else Int32(0)
        #: This warpgroup's first row in the tile.
        self.first_row = self.warpgroup_m * (64 * g.m_blocks)
        self.rank = Int32(cute.arch.block_idx_in_cluster()) if g.cluster_size > 1 else Int32(0)
        #: Which part of k this CTA has, and its place among the CTAs that have the same part.
        self.split, place = divide(self.rank, g.multicast_size) if g.splits > 1 else (Int32(0), self.rank)
        self.cta_n, self.cta_m = divide(place, g.cluster_m)
        self.first_peer = self.split * g.multicast_size
