//! The verbs that need the soft device. Our librdmacm implements them, with the prefix `ibcm_`, and
//! each symbol here only passes its arguments on.

/// Exports verbs that forward their calls. No verb has more than six arguments, and all are
/// integers or pointers. One signature therefore serves them all, as a callee ignores the arguments
/// that it does not take.
macro_rules! forward {
    ($export:ident $($version:literal)?: $name:ident $($rest:ident)*) => {
        $export! { $($version)?
            fn $name(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> u64 {
                unsafe extern "C-unwind" {
                    #[link_name = concat!("ibcm_", stringify!($name))]
                    fn verb(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> u64;
                }
                // SAFETY: the program's arguments are that verb's.
                unsafe { verb(a, b, c, d, e, f) }
            }
        }
        forward!($export $($version)?: $($rest)*);
    };
    ($export:ident $($version:literal)?:) => {};
}

forward!(export "1.0": ibv_create_comp_channel ibv_destroy_comp_channel);
forward!(export "1.1":
    ibv_get_device_list ibv_free_device_list ibv_get_device_name ibv_get_device_guid ibv_open_device
    ibv_close_device ibv_get_async_event ibv_ack_async_event ibv_query_device ibv_query_port
    ibv_query_gid ibv_query_pkey ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_rereg_mr ibv_dereg_mr
    ibv_create_cq ibv_resize_cq ibv_destroy_cq ibv_get_cq_event ibv_ack_cq_events ibv_create_srq
    ibv_modify_srq ibv_query_srq ibv_destroy_srq ibv_create_qp ibv_modify_qp ibv_query_qp
    ibv_destroy_qp ibv_create_ah ibv_init_ah_from_wc ibv_create_ah_from_wc ibv_destroy_ah
    ibv_attach_mcast ibv_detach_mcast
);
forward!(export "1.5": ibv_get_pkey_index);
forward!(export "1.6": ibv_qp_to_qp_ex);
forward!(export "1.7": ibv_reg_mr_iova);
forward!(export "1.8": ibv_reg_mr_iova2);
forward!(export "1.11": _ibv_query_gid_ex _ibv_query_gid_table);
forward!(export "1.15": ibv_reg_mr_ex);
forward!(export "1.17": ibv_alloc_buf ibv_free_buf ibv_reg_buf_mr);
forward!(export_private: ibv_query_gid_type);
