//! What each adapter does, from its kernel driver in Linux 6.12 and its provider in rdma-core.
//!
//! Where the firmware decides a size, the profile has a typical value.

/// One adapter in one mode.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The name by which `IBCM_TEST_ADAPTER` selects this profile.
    pub name: &'static str,
    /// `max_qp_wr` and `max_srq_wr`.
    pub depths: [u32; 2],
    /// `max_sge`.
    pub segments: u32,
    /// `max_qp_rd_atom` and `max_qp_init_rd_atom`.
    pub read_depths: [u8; 2],
    /// Maps the inline size that is asked for to the size granted, or to `None` if the adapter
    /// refuses the queue pair.
    pub inline: fn(u32) -> Option<u32>,
    /// Whether `device_cap_flags` has a window of type 2.
    pub advertises_windows: bool,
    /// Whether its provider has `alloc_mw`.
    pub makes_windows: bool,
    /// Whether its provider posts a send with invalidate.
    pub invalidates: bool,
    /// Whether it has atomics.
    pub atomics: bool,
    /// Whether it has `attach_mcast`.
    pub multicast: bool,
    /// Whether a queue pair on Ethernet takes an alternate path.
    pub roce_alternates: bool,
    /// The vendor options (ECE) of its firmware, or `None` if its provider has no ECE calls.
    pub ece_options: Option<u32>,
    /// What it leaves in `wc.sl` on Ethernet, in place of a service level.
    pub roce_service_level: Option<u8>,
    /// Whether it leaves an earlier completion's flags beside `IBV_WC_WITH_INV`.
    pub stale_flags: bool,
    /// Whether a failed completion has an earlier one's opcode.
    pub stale_opcode: bool,
    /// Whether it refuses an InfiniBand address with no GRH.
    pub needs_grh: bool,
    /// Whether `ibv_query_port` reports that a GRH is needed. Only old versions of rdma-core do
    /// not.
    pub shows_grh_flag: bool,
    /// Whether it sends SM_CHANGE.
    pub reports_sm_change: bool,
    /// How many firmware commands one `query_port` takes. The stand-in sleeps for each.
    pub commands_per_query: u32,
}

/// A ConnectX-5 on Ethernet.
pub const MLX5_ROCE: Profile = Profile {
    name: "mlx5-roce",
    depths: [8192, 32_767],
    segments: 30,
    read_depths: [16, 16],
    // What fits a work request of whole 64-byte blocks: `mlx5_calc_send_wqe`.
    inline: |asked| (asked <= 828).then(|| (asked.max(60) + 4).next_multiple_of(64) - 4),
    advertises_windows: true,
    makes_windows: true,
    invalidates: true,
    atomics: true,
    multicast: true,
    roce_alternates: false,
    ece_options: Some(0b111),
    // `MLX5_CQE_RESPONDER_ROCE_L3_HEADER_TYPE_IPV4`.
    roce_service_level: Some(2),
    stale_flags: false,
    stale_opcode: true,
    needs_grh: false,
    shows_grh_flag: true,
    reports_sm_change: false,
    commands_per_query: 2,
};

/// A virtual function of a ConnectX-5 on InfiniBand.
pub const MLX5_VF: Profile =
    Profile { name: "mlx5-vf", needs_grh: true, commands_per_query: 5, ..MLX5_ROCE };

/// A ConnectX-3 on InfiniBand.
pub const MLX4: Profile = Profile {
    name: "mlx4",
    depths: [16_351, 16_383],
    segments: 32,
    read_depths: [16, 128],
    // A work request's size is a power of two: `mlx4_set_sq_sizes`.
    inline: |asked| [28, 88, 208, 448, 928].into_iter().find(|&granted| granted >= asked),
    roce_alternates: true,
    ece_options: None,
    roce_service_level: None,
    stale_flags: true,
    commands_per_query: 1,
    ..MLX5_ROCE
};

/// A NetXtreme-E on Ethernet.
pub const BNXT_RE: Profile = Profile {
    name: "bnxt_re",
    depths: [65_534, 65_534],
    segments: 6,
    read_depths: [126, 126],
    inline: |asked| (asked <= 96).then_some(asked),
    makes_windows: false,
    invalidates: false,
    atomics: false,
    multicast: false,
    ece_options: None,
    // The bits that tell the IP version.
    roce_service_level: Some(2),
    stale_opcode: false,
    commands_per_query: 0,
    ..MLX5_ROCE
};

/// Omni-Path, whose verbs are the kernel's rdmavt.
pub const HFI1: Profile = Profile {
    name: "hfi1",
    depths: [16_383, 131_071],
    segments: 96,
    read_depths: [16, 255],
    // `rvt_create_qp` writes 0 back, whatever was asked.
    inline: |_| Some(0),
    advertises_windows: false,
    makes_windows: false,
    stale_flags: false,
    stale_opcode: false,
    reports_sm_change: true,
    commands_per_query: 0,
    ..MLX4
};

/// Every profile.
pub const PROFILES: [Profile; 5] = [MLX5_ROCE, MLX5_VF, MLX4, BNXT_RE, HFI1];

impl Profile {
    /// The profile that `IBCM_TEST_ADAPTER` names for a whole suite, if the variable is set.
    pub fn of_this_suite() -> Option<Self> {
        let name = std::env::var("IBCM_TEST_ADAPTER").ok()?;
        Some(PROFILES.into_iter().find(|it| it.name == name).expect("a profile has that name"))
    }
}
