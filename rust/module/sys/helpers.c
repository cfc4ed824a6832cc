// SPDX-License-Identifier: GPL-2.0
/*
 * The kernel's inline functions, macros and configuration-dependent fields, as functions that Rust
 * can call. Nothing is decided here. This file is also bindgen's input.
 */
#include <asm/ioctls.h>
#include <linux/bpf-cgroup.h>
#include <linux/cgroup.h>
#include <linux/icmpv6.h>
#include <linux/inetdevice.h>
#include <linux/memcontrol.h>
#include <linux/mmu_notifier.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/sched/mm.h>
#include <linux/seq_file_net.h>
#include <linux/tls.h>
#include <linux/user_namespace.h>
#include <linux/netfilter_ipv4.h>
#include <net/addrconf.h>
#include <net/icmp.h>
#include <net/inet6_hashtables.h>
#include <net/inet_common.h>
#include <net/ip6_route.h>
#include <net/netdev_lock.h>
#include <net/netns/generic.h>
#include <net/sock_reuseport.h>
#include <net/tcp.h>
#include <net/transp_v6.h>
#include <net/udp_tunnel.h>
#include <net/xfrm.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_cm.h>
#include <rdma/rdma_cm.h>
#include <rdma/rdma_cm_ib.h>
#include <rdma/sdp_socket.h>

#ifndef __BINDGEN__
#define CREATE_TRACE_POINTS
#endif
#include "trace.h"

#define GET(object, type, name, value) \
	type sdp_##object##_##name(struct object *it) { return value; }
#define SET(object, type, name, effect) \
	void sdp_##object##_set_##name(struct object *it, type value) { effect; }
#define FIELD(object, type, name, field) \
	GET(object, type, name, READ_ONCE(field)) SET(object, type, name, WRITE_ONCE(field, value))
#define BITFIELD(object, type, name, field) \
	GET(object, type, name, field) SET(object, type, name, field = value)
#define DO(object, name, effect) \
	void sdp_##object##_##name(struct object *it) { effect; }

enum {
	SDP_SOCK_SIZE = sizeof(struct sock),
	SDP_GFP_KERNEL = (__force unsigned int)GFP_KERNEL,
	SDP_GFP_MAYFAIL = (__force unsigned int)(GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN),
	SDP_GFP_ATOMIC_ACCOUNT = (__force unsigned int)(GFP_ATOMIC | __GFP_ACCOUNT | __GFP_NOWARN),
	SDP_SEQ_NET_SIZE = sizeof(struct seq_net_private),
	SDP_DMA_COHERENT = DMA_ATTR_REQUIRE_COHERENT,
	SDP_URG_VALID = TCP_URG_VALID,
	SDP_URG_READ = TCP_URG_READ,
	SDP_SLAB_ACCOUNT = (__force unsigned int)SLAB_ACCOUNT,
};

/* Tasks, time and work. */
bool sdp_fatal_signal_pending(void) { return fatal_signal_pending(current); }
bool sdp_task_is_exiting(void) { return current->flags & PF_EXITING; }
bool sdp_need_resched(void) { return need_resched(); }
unsigned int sdp_online_cpus(void) { return num_online_cpus(); }
unsigned int sdp_current_cpu(void) { return raw_smp_processor_id(); }
void sdp_disable_softirqs(void) { local_bh_disable(); }
void sdp_enable_softirqs(void) { local_bh_enable(); }
unsigned long sdp_usecs_to_jiffies(unsigned int us) { return usecs_to_jiffies(us); }
void sdp_init_wait(struct wait_queue_entry *entry) { init_wait(entry); }
void sdp_init_lasting_wait(struct wait_queue_entry *entry) { init_wait(entry); entry->func = default_wake_function; }
void sdp_init_waitqueue(struct wait_queue_head *queue) { init_waitqueue_head(queue); }
void sdp_wake_all(struct wait_queue_head *queue) { if (wq_has_sleeper(queue)) wake_up_all(queue); }
struct workqueue_struct *sdp_alloc_workqueue(void) { return alloc_workqueue("sdp", WQ_UNBOUND, 0); }
/* Each initializer is a class to lockdep. An item that waits for others must not share theirs. */
void sdp_init_work(struct delayed_work *work, work_func_t func, bool drains)
{
	if (drains)
		INIT_DELAYED_WORK(work, func);
	else
		INIT_DELAYED_WORK(work, func);
}
bool sdp_queue_work(struct workqueue_struct *queue, struct delayed_work *work) { return queue_delayed_work(queue, work, 0); }
bool sdp_move_work(struct workqueue_struct *queue, struct delayed_work *work, unsigned long delay) { return mod_delayed_work(queue, work, delay); }
void sdp_swap_module(struct module *old, struct module *new) { __module_get(new); module_put(old); }
static u32 namespace_maker(struct user_namespace *ns)
{
	while (ns->level > 1)
		ns = ns->parent;
	return __kuid_val(ns->owner);
}
/* Who made the outermost user namespace that the socket was made in, or else that the task is in; or 0. */
u32 sdp_sock_namespace_maker(struct sock *sk)
{
	struct file *file;
	u32 maker;

	read_lock_bh(&sk->sk_callback_lock);
	file = sk->sk_socket ? READ_ONCE(sk->sk_socket->file) : NULL;
	maker = file ? namespace_maker(file->f_cred->user_ns) : 0;
	read_unlock_bh(&sk->sk_callback_lock);
	return maker ?: namespace_maker(current_user_ns());
}

/* Memory. */
struct mem_cgroup *sdp_set_active_memcg(struct mem_cgroup *memcg) { return set_active_memcg(memcg); }
struct mem_cgroup *sdp_memcg_get(struct mem_cgroup *memcg) { return mem_cgroup_tryget(memcg) ? memcg : NULL; }
bool sdp_pages_are_memory(struct page **pages, size_t count)
{
	while (count--) {
		struct folio *folio = page_folio(pages[count]);

		if (!folio_test_anon(folio) && !folio_test_swapbacked(folio) && !folio_test_hugetlb(folio))
			return false;
	}
	return true;
}
void sdp_memcg_put(struct mem_cgroup *memcg) { mem_cgroup_put(memcg); }
struct mem_cgroup *sdp_current_memcg(void) { return get_mem_cgroup_from_mm(current->mm); }
GET(sock, struct mem_cgroup *, memcg, mem_cgroup_from_sk(it))
struct mem_cgroup *sdp_memcg_parent(struct mem_cgroup *memcg) { return parent_mem_cgroup(memcg); }
#ifdef CONFIG_MEMCG
/* These three count pages. */
unsigned long sdp_memcg_limit(struct mem_cgroup *memcg) { return min(READ_ONCE(memcg->memory.max), READ_ONCE(memcg->memory.high)); }
unsigned long sdp_memcg_usage(struct mem_cgroup *memcg) { return page_counter_read(&memcg->memory); }
/* The page cache of a cgroup and its first descendants. memory.stat's sums are not exported. */
unsigned long sdp_memcg_cache(struct mem_cgroup *memcg, unsigned int most)
{
	struct cgroup_subsys_state *css;
	long pages = 0;
	int node, zone;

	guard(rcu)();
	css_for_each_descendant_pre(css, &memcg->css) {
		if (!most--)
			break;
		for_each_node_state(node, N_MEMORY) {
			struct lruvec *lists = &mem_cgroup_from_css(css)->nodeinfo[node]->lruvec;

			for (zone = 0; zone < MAX_NR_ZONES; zone++) {
				pages += mem_cgroup_get_zone_lru_size(lists, LRU_INACTIVE_FILE, zone);
				pages += mem_cgroup_get_zone_lru_size(lists, LRU_ACTIVE_FILE, zone);
#ifdef CONFIG_LRU_GEN
				for (int gen = 0; gen < MAX_NR_GENS; gen++)
					pages += READ_ONCE(lists->lrugen.nr_pages[gen][LRU_GEN_FILE][zone]);
#endif
			}
		}
	}
	return max(pages, 0L);
}
/* A worker that ran up a debt over memory.high would be put to sleep for it, in whoever's job came next. */
void sdp_clear_worker_over_high(void) { if (current->flags & PF_KTHREAD) current->memcg_nr_pages_over_high = 0; }
#else
void sdp_clear_worker_over_high(void) {}
unsigned long sdp_memcg_limit(struct mem_cgroup *memcg) { return ULONG_MAX; }
unsigned long sdp_memcg_usage(struct mem_cgroup *memcg) { return 0; }
unsigned long sdp_memcg_cache(struct mem_cgroup *memcg, unsigned int most) { return 0; }
#endif
u64 *sdp_counters_alloc(size_t count) { return (u64 *)(__force unsigned long)__alloc_percpu(count * sizeof(u64), 8); }
void sdp_counters_free(u64 *counters) { free_percpu((u64 __percpu *)(unsigned long)counters); }
void sdp_counter_add(u64 *counter, u64 value) { this_cpu_add(*(u64 __percpu *)(unsigned long)counter, value); }
u64 sdp_counter_sum(u64 *counter)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += READ_ONCE(*per_cpu_ptr((u64 __percpu *)(unsigned long)counter, cpu));
	return sum;
}
void sdp_copy_from_page(void *to, struct page *page, size_t offset, size_t len) { memcpy_from_page(to, page, offset, len); }
GET(page, bool, can_be_kept, sendpage_ok(it))
void sdp_pages_dirty(struct page **pages, size_t count) { while (count--) if (!folio_test_dirty(page_folio(pages[count]))) set_page_dirty_lock(pages[count]); }
DO(page, get, get_page(it))
DO(page, put, put_page(it))
int sdp_pin_longterm(unsigned long start, int count, bool write, struct page **pages) { return pin_user_pages_fast(start, count, FOLL_LONGTERM | (write ? FOLL_WRITE : 0), pages); }
/* folio_is_longterm_pinnable() needs a symbol that is not exported, so this goes by the whole zone. */
static bool is_leasable(struct folio *folio)
{
	/* There the notifier's lock sleeps, which the OOM reaper must not. */
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return false;
	if (is_zero_folio(folio))
		return true;
#ifdef CONFIG_CMA
	if (folio_zone(folio)->cma_pages)
		return false;
#endif
	return folio_test_anon(folio) && !folio_test_hugetlb(folio) && folio_zonenum(folio) < ZONE_MOVABLE;
}
/* The size of the folios that pages are in, or 0 if one of them may not stay pinned. */
size_t sdp_leasable_footprint(struct page **pages, size_t count)
{
	struct folio *last = NULL;
	size_t bytes = 0;

	while (count--) {
		struct folio *folio = page_folio(pages[count]);

		if (folio == last)
			continue;
		if (!is_leasable(folio))
			return 0;
		bytes += folio_size(folio);
		last = folio;
	}
	return bytes;
}
void sdp_sg_set_page(struct scatterlist *sg, struct page *page, u32 len, u32 offset) { sg_set_page(sg, page, len, offset); }

/* What the calling thread may do with each protection key. */
#if defined(CONFIG_X86)
u64 sdp_protection_keys(void) { return read_pkru(); }
#elif defined(CONFIG_ARM64_POE)
u64 sdp_protection_keys(void) { return system_supports_poe() ? read_sysreg_s(SYS_POR_EL0) : 0; }
#else
u64 sdp_protection_keys(void) { return 0; }
#endif

/* An address space's invalidations, counted as they begin and end, and the pins that the next one lets go. */
struct sdp_mm_notifier;
struct sdp_parked { struct list_head link; void (*unpin)(void *context); void *context; };
#ifdef CONFIG_MMU_NOTIFIER
struct sdp_mm_notifier { struct mmu_notifier notifier; atomic_long_t begun, ended; spinlock_t lock; struct list_head parked; };
#define COUNTS(it) container_of(it, struct sdp_mm_notifier, notifier)
static void notifier_release(struct mmu_notifier *notifier, struct mm_struct *mm)
{
	struct sdp_mm_notifier *it = COUNTS(notifier);

	/* Its barrier pairs with the one in sdp_mm_notifier_park(). An entry is listed until it is unpinned. */
	atomic_long_inc_return(&it->begun);
	while (!list_empty_careful(&it->parked)) {
		guard(spinlock)(&it->lock);
		struct sdp_parked *first = list_first_entry_or_null(&it->parked, struct sdp_parked, link);

		if (first) {
			first->unpin(first->context);
			list_del_init_careful(&first->link);
		}
	}
}
static int notifier_begin(struct mmu_notifier *it, const struct mmu_notifier_range *range) { notifier_release(it, range->mm); return 0; }
static void notifier_end(struct mmu_notifier *it, const struct mmu_notifier_range *range) { atomic_long_inc_return(&COUNTS(it)->ended); }
static struct mmu_notifier *notifier_alloc(struct mm_struct *mm)
{
	struct sdp_mm_notifier *it = kzalloc(sizeof(*it), (__force gfp_t)SDP_GFP_MAYFAIL);

	if (!it)
		return ERR_PTR(-ENOMEM);
	spin_lock_init(&it->lock);
	INIT_LIST_HEAD(&it->parked);
	return &it->notifier;
}
static void notifier_free(struct mmu_notifier *it) { kfree(COUNTS(it)); }
static const struct mmu_notifier_ops notifier_ops = {
	.invalidate_range_start = notifier_begin, .invalidate_range_end = notifier_end, .release = notifier_release,
	.alloc_notifier = notifier_alloc, .free_notifier = notifier_free,
};
struct sdp_mm_notifier *sdp_mm_notifier_get(void) { return (void *)mmu_notifier_get(&notifier_ops, current->mm); }
void sdp_mm_notifier_put(struct sdp_mm_notifier *it) { mmu_notifier_put(&it->notifier); }
long sdp_mm_notifier_begun(struct sdp_mm_notifier *it) { return atomic_long_read_acquire(&it->begun); }
long sdp_mm_notifier_ended(struct sdp_mm_notifier *it) { return atomic_long_read_acquire(&it->ended); }
bool sdp_mm_notifier_park(struct sdp_mm_notifier *it, struct sdp_parked *pins, long generation)
{
	guard(spinlock)(&it->lock);
	list_add(&pins->link, &it->parked);
	smp_mb();
	if (atomic_long_read(&it->begun) != generation)
		list_del_init(&pins->link);
	return !list_empty(&pins->link);
}
void sdp_mm_notifier_unpark(struct sdp_mm_notifier *it, struct sdp_parked *pins) { guard(spinlock)(&it->lock); list_del_init(&pins->link); }
#else
bool sdp_mm_notifier_park(struct sdp_mm_notifier *it, struct sdp_parked *pins, long generation) { return false; }
void sdp_mm_notifier_unpark(struct sdp_mm_notifier *it, struct sdp_parked *pins) { }
struct sdp_mm_notifier *sdp_mm_notifier_get(void) { return ERR_PTR(-EOPNOTSUPP); }
void sdp_mm_notifier_put(struct sdp_mm_notifier *it) { }
long sdp_mm_notifier_begun(struct sdp_mm_notifier *it) { return 0; }
long sdp_mm_notifier_ended(struct sdp_mm_notifier *it) { return 0; }
#endif
void sdp_mm_notifier_barrier(void) { mmu_notifier_synchronize(); }
/* Whether the task's page tables have this page at an address. */
bool sdp_page_is_at(struct page *page, unsigned long address, bool write)
{
	struct page *found;

	if (get_user_pages_fast_only(address, 1, write ? FOLL_WRITE : 0, &found) != 1)
		return false;
	put_page(found);
	return found == page;
}

/* Messages. */
GET(msghdr, struct iov_iter *, iter, &it->msg_iter)
GET(msghdr, size_t, left, msg_data_left(it))
SET(msghdr, size_t, left, iov_iter_reexpand(&it->msg_iter, value))
GET(msghdr, size_t, user_segment, user_backed_iter(&it->msg_iter) ? iov_iter_single_seg_count(&it->msg_iter) : 0)
unsigned long sdp_iter_address(struct iov_iter *iter) { return (unsigned long)iter_iov_addr(iter); }
/* An empty message that only security modules are meant to see. */
static char send_check;
int sdp_socket_check_send(struct socket *socket)
{
	struct msghdr msg = { .msg_control = &send_check };

	iov_iter_kvec(&msg.msg_iter, ITER_SOURCE, NULL, 0, 0);
	return sock_sendmsg(socket, &msg);
}
GET(msghdr, bool, is_send_check, !it->msg_control_is_user && it->msg_control == &send_check)
GET(msghdr, bool, wants_inq, it->msg_get_inq)
GET(msghdr, bool, is_over_pages, iov_iter_is_bvec(&it->msg_iter))
GET(msghdr, struct ubuf_info *, ubuf, it->msg_ubuf)
int sdp_msghdr_import(struct msghdr *msg, unsigned long address, size_t len) { return import_ubuf(ITER_SOURCE, (void __user *)address, len, &msg->msg_iter); }
SET(msghdr, int, inq, it->msg_inq = value)
FIELD(msghdr, size_t, control_room, it->msg_controllen)
FIELD(msghdr, unsigned int, flags, it->msg_flags)
size_t sdp_copy_from_msg(struct msghdr *msg, void *to, size_t len) { guard(pagefault)(); return copy_from_iter(to, len, &msg->msg_iter); }
size_t sdp_copy_to_msg(struct msghdr *msg, const void *from, size_t len) { guard(pagefault)(); return copy_to_iter(from, len, &msg->msg_iter); }
bool sdp_copy_whole_from_msg(struct msghdr *msg, void *to, size_t len) { guard(pagefault)(); return copy_from_iter_full(to, len, &msg->msg_iter); }
bool sdp_copy_whole_to_msg(struct msghdr *msg, const void *from, size_t len) { guard(pagefault)(); return copy_to_iter_full(from, len, &msg->msg_iter); }
int sdp_check_cmsgs(struct sock *sk, struct msghdr *msg) { struct sockcm_cookie cookie = {}; return sock_cmsg_send(sk, msg, &cookie); }
int sdp_copy_from_sockptr(void *to, const sockptr_t *from, size_t len) { return copy_from_sockptr(to, *from, len); }
struct ubuf_info *sdp_zerocopy_begin(struct sock *sk, size_t len) { return msg_zerocopy_realloc(sk, len, NULL, false); }
DO(ubuf_info, get, net_zcopy_get(it))
DO(ubuf_info, put, net_zcopy_put(it))
DO(ubuf_info, put_copied, it->ops->complete(NULL, it, false))
/* io_uring takes any packet, and nothing else, for a sign that the pages were used. */
DO(ubuf_info, put_used, struct sk_buff *sign = it->ops == &msg_zerocopy_ubuf_ops ? NULL : alloc_skb(0, GFP_KERNEL); it->ops->complete(sign, it, true); consume_skb(sign))
DO(ubuf_info, abort, net_zcopy_put_abort(it, true))

/* Sockets. */
FIELD(socket, struct sock *, sock, it->sk)
GET(socket, short, type, it->type)
GET(socket, struct wait_queue_head *, wait_queue, &it->wq.wait)
SET(socket, short, type, it->type = value)
FIELD(socket, const struct proto_ops *, ops, it->ops)
void sdp_socket_publish_ops(struct socket *it, const struct proto_ops *ops) { smp_store_release(&it->ops, ops); }
FIELD(socket, socket_state, state, it->state)
GET(socket, bool, is_unconnected, READ_ONCE(it->state) == SS_UNCONNECTED)
GET(socket, bool, is_nonblocking, it->file && (it->file->f_flags & O_NONBLOCK))
DO(socket, want_space, set_bit(SOCKWQ_ASYNC_NOSPACE, &it->wq.flags))
DO(socket, claim_options, set_bit(SOCK_CUSTOM_SOCKOPT, &it->flags); set_bit(SOCK_SUPPORT_ZC, &it->flags))
DO(socket, release_options, clear_bit(SOCK_CUSTOM_SOCKOPT, &it->flags); smp_mb__after_atomic())
int sdp_socket_ask_for_ulp(struct socket *socket, const char *name, unsigned int len) { return sock_common_setsockopt(socket, SOL_TCP, TCP_ULP, KERNEL_SOCKPTR((char *)name), len); }
void sdp_poll_wait(struct file *file, struct socket *sock, poll_table *table) { sock_poll_wait(file, sock, table); }
DO(sock, hold, sock_hold(it))
DO(sock, put, sock_put(it))
DO(sock, orphan, sock_orphan(it))
DO(sock, purge_errors, skb_queue_purge(&it->sk_error_queue))
DO(sock, purge_errors_at_end, it->sk_destruct = sdp_sock_purge_errors)
DO(sock, lock, lock_sock(it))
DO(sock, unlock, release_sock(it))
/* A child has no struct socket until it is accepted. Nor has an orphan, but that is dead. */
GET(sock, bool, is_unaccepted, !READ_ONCE(it->sk_socket) && !sock_flag(it, SOCK_DEAD))
GET(sock, bool, is_locked, READ_ONCE(it->sk_lock.owned))
GET(sock, struct wait_queue_head *, lock_queue, &it->sk_lock.wq)
DO(sock, write_space, READ_ONCE(it->sk_write_space)(it))
void sdp_sock_wake_writers(struct sock *sk)
{
	struct socket_wq *queue;

	guard(rcu)();
	queue = rcu_dereference(sk->sk_wq);
	if (skwq_has_sleeper(queue))
		wake_up_interruptible_poll(&queue->wait, EPOLLOUT | EPOLLWRNORM | EPOLLWRBAND);
	sk_wake_async_rcu(sk, SOCK_WAKE_SPACE, POLL_OUT);
}
void sdp_sock_wake_pollers(struct sock *sk)
{
	struct socket_wq *queue;

	guard(rcu)();
	queue = rcu_dereference(sk->sk_wq);
	if (skwq_has_sleeper(queue))
		wake_up_interruptible(&queue->wait);
}
DO(sock, state_change, READ_ONCE(it->sk_state_change)(it))
DO(sock, error_report, sk_error_report(it))
DO(sock, send_connected, sk_wake_async(it, SOCK_WAKE_IO, POLL_OUT))
DO(sock, send_hang_up, sk_wake_async(it, SOCK_WAKE_WAITD, POLL_HUP))
DO(sock, send_sigurg, read_lock_bh(&it->sk_callback_lock); sk_send_sigurg(it); read_unlock_bh(&it->sk_callback_lock))
GET(sock, struct net *, net, sock_net(it))
GET(sock, int, take_error, sock_error(it))
GET(sock, bool, has_queued_error, !skb_queue_empty_lockless(&it->sk_error_queue))
GET(sock, u32, uid, __kuid_val(sk_uid(it)))
GET(sock, u32, shown_uid, from_kuid_munged(current_user_ns(), sk_uid(it)))
GET(sock, u64, inode, sock_i_ino(it))
GET(sock, u16, family, it->sk_family)
SET(sock, u16, protocol, it->sk_protocol = value)
SET(sock, void *, user_data, it->sk_user_data = value)
void sdp_sock_copy_label(struct sock *from, struct sock *to) { security_sk_clone(from, to); }
FIELD(sock, int, error, it->sk_err)
void sdp_sock_replace_error(struct sock *sk, int from, int to) { cmpxchg(&sk->sk_err, from, to); }
FIELD(sock, u8, state, it->sk_state)
FIELD(sock, int, send_buffer, it->sk_sndbuf)
FIELD(sock, int, receive_buffer, it->sk_rcvbuf)
FIELD(sock, int, low_water, it->sk_rcvlowat)
FIELD(sock, int, peek_offset, it->sk_peek_off)
FIELD(sock, long, send_timeout, it->sk_sndtimeo)
FIELD(sock, long, receive_timeout, it->sk_rcvtimeo)
FIELD(sock, unsigned long, linger_time, it->sk_lingertime)
FIELD(sock, int, bound_device, it->sk_bound_dev_if)
FIELD(sock, u32, mark, it->sk_mark)
BITFIELD(sock, bool, skips_checksums, it->sk_no_check_tx)
#ifdef CONFIG_NET_RX_BUSY_POLL
FIELD(sock, u32, busy_poll, it->sk_ll_usec)
FIELD(sock, bool, prefers_busy_poll, it->sk_prefer_busy_poll)
SET(sock, u32, napi_id, WRITE_ONCE(it->sk_napi_id, value))
#else
SET(sock, u32, napi_id, )
GET(sock, u32, busy_poll, 0) SET(sock, u32, busy_poll, )
GET(sock, bool, prefers_busy_poll, false) SET(sock, bool, prefers_busy_poll, )
#endif
BITFIELD(sock, u8, user_locks, it->sk_userlocks)
BITFIELD(sock, bool, reuse_address, it->sk_reuse)
BITFIELD(sock, bool, reuse_port, it->sk_reuseport)
void sdp_sock_set_classes(struct sock *sk, int tos, int tclass)
{
	WRITE_ONCE(inet_sk(sk)->tos, tos);
	if (inet6_sk(sk))
		inet6_sk(sk)->tclass = tclass;
}
DO(sock, forget_route, sk_dst_reset(it))
bool sdp_sock_flag(struct sock *sk, enum sock_flags flag) { return sock_flag(sk, flag); }
void sdp_sock_set_flag(struct sock *sk, enum sock_flags flag, bool value) { sock_valbool_flag(sk, flag, value); }

/* TCP sockets. */
DO(sock, lock_callbacks, write_lock_bh(&it->sk_callback_lock))
DO(sock, unlock_callbacks, write_unlock_bh(&it->sk_callback_lock))
DO(sock, put_any, sock_gen_put(it))
DO(sock, lock_children, spin_lock_bh(&inet_csk(it)->icsk_accept_queue.rskq_lock))
DO(sock, unlock_children, spin_unlock_bh(&inet_csk(it)->icsk_accept_queue.rskq_lock))
DO(sock, shut_write, WRITE_ONCE(it->sk_shutdown, it->sk_shutdown | SEND_SHUTDOWN); it->sk_prot->shutdown(it, SEND_SHUTDOWN))
typedef void (*sdp_sock_callback)(struct sock *);
FIELD(sock, sdp_sock_callback, on_state_change, it->sk_state_change)
FIELD(sock, const struct tcp_ulp_ops *, ulp, inet_csk(it)->icsk_ulp_ops)
GET(sock, void *, ulp_data, rcu_access_pointer(inet_csk(it)->icsk_ulp_data))
SET(sock, void *, ulp_data, rcu_assign_pointer(inet_csk(it)->icsk_ulp_data, value))
FIELD(sock, struct request_sock *, first_child, inet_csk(it)->icsk_accept_queue.rskq_accept_head)
SET(sock, struct request_sock *, last_child, WRITE_ONCE(inet_csk(it)->icsk_accept_queue.rskq_accept_tail, value))
FIELD(request_sock, struct request_sock *, next, it->dl_next)
GET(request_sock, struct sock *, sock, it->sk)
GET(request_sock, u32, sent_isn, tcp_rsk(it)->snt_isn)
GET(request_sock, u32, received_isn, tcp_rsk(it)->rcv_isn)
GET(sock, struct socket *, socket, it->sk_socket)
GET(sock, bool, has_tcps_calls, it->sk_prot == &tcp_prot || it->sk_prot == &tcpv6_prot)
GET(sock, bool, holds_net, it->sk_net_refcnt)
GET(sock, bool, is_kernels, it->sk_kern_sock)
GET(sock, u8, shutdown, READ_ONCE(it->sk_shutdown))
GET(sock, u16, local_port, READ_ONCE(it->sk_num))
GET(sock, u16, peer_port, ntohs(READ_ONCE(it->sk_dport)))
GET(sock, u32, local_v4, READ_ONCE(it->sk_rcv_saddr))
GET(sock, u32, peer_v4, READ_ONCE(it->sk_daddr))
GET(sock, struct in6_addr, local_v6, it->sk_v6_rcv_saddr)
GET(sock, struct in6_addr, peer_v6, it->sk_v6_daddr)
GET(sock, u32, write_seq, READ_ONCE(tcp_sk(it)->write_seq))
GET(sock, u32, snd_una, READ_ONCE(tcp_sk(it)->snd_una))
GET(sock, u32, rcv_nxt, READ_ONCE(tcp_sk(it)->rcv_nxt))
GET(sock, u32, copied_seq, READ_ONCE(tcp_sk(it)->copied_seq))
FIELD(sock, u16, urg_data, tcp_sk(it)->urg_data)
GET(sock, u32, urg_seq, READ_ONCE(tcp_sk(it)->urg_seq))
GET(sock, u64, bytes_sent, READ_ONCE(tcp_sk(it)->bytes_sent) - READ_ONCE(tcp_sk(it)->bytes_retrans))
GET(sock, u64, bytes_acked, READ_ONCE(tcp_sk(it)->bytes_acked))
GET(sock, u64, bytes_received, READ_ONCE(tcp_sk(it)->bytes_received))
GET(sock, bool, is_corked, tcp_sk(it)->nonagle & TCP_NAGLE_CORK)
GET(sock, bool, reports_inq, tcp_sk(it)->recvmsg_inq)
GET(sock, bool, defers_connect, tcp_sk(it)->fastopen_connect)
GET(sock, bool, is_short_of_room, !sk_stream_is_writeable(it))
GET(sock, bool, is_readable, tcp_epollin_ready(it, READ_ONCE(it->sk_rcvlowat)))
GET(sock, bool, is_v6_only, it->sk_ipv6only)
GET(sock, bool, has_nodelay, tcp_sk(it)->nonagle & TCP_NAGLE_OFF)
GET(sock, bool, binds_freely, inet_test_bit(FREEBIND, it))
GET(sock, bool, binds_without_port, inet_test_bit(BIND_ADDRESS_NO_PORT, it))
/* Where TCP keeps the options that tune what SDP does not have. An accepted socket inherits all but the first two. */
#define INERT_FIELDS(X) \
	X(icsk->icsk_accept_queue.rskq_defer_accept) X(icsk->icsk_accept_queue.fastopenq.max_qlen) \
	X(icsk->icsk_syn_retries) X(icsk->icsk_rto_max) X(icsk->icsk_rto_min) X(icsk->icsk_delack_max) \
	X(tp->rx_opt.user_mss) X(tp->linger2) X(tp->window_clamp) X(tp->thin_lto) \
	X(inet->inet_flags) X(inet->uc_ttl) X(inet->pmtudisc) X(inet->uc_index) \
	if (np) { X(np->rxopt.all) X(np->hop_limit) X(np->pmtudisc) X(np->ucast_oif) }
#define COPY_INERT(name, X) \
	void sdp_sock_##name##_inert(struct sock *sk, struct sdp_inert *inert) \
	{ \
		struct inet_connection_sock *icsk = inet_csk(sk); \
		struct ipv6_pinfo *np = inet6_sk(sk); \
		struct inet_sock *inet = inet_sk(sk); \
		struct tcp_sock *tp = tcp_sk(sk); \
		int *next = inert->values; \
		INERT_FIELDS(X) \
	}
#define SAVE(field) *next++ = data_race(field + 0);
#define LOAD(field) field = *next++;
struct sdp_inert { int values[18]; };
COPY_INERT(save, SAVE)
COPY_INERT(load, LOAD)
GET(sock, u32, silent_millis, jiffies_to_msecs(keepalive_time_elapsed(tcp_sk(it))))
GET(sock, int, keep_idle, keepalive_time_when(tcp_sk(it)) / HZ)
GET(sock, int, keep_interval, keepalive_intvl_when(tcp_sk(it)) / HZ)
GET(sock, int, keep_count, keepalive_probes(tcp_sk(it)))
GET(sock, int, user_timeout, READ_ONCE(inet_csk(it)->icsk_user_timeout))
GET(sock, int, notsent_lowat, READ_ONCE(tcp_sk(it)->notsent_lowat))
GET(sock, int, tos, READ_ONCE(inet_sk(it)->tos))
GET(sock, int, tclass, inet6_sk(it) ? inet6_sk(it)->tclass : 0)
int sdp_sock_queue_ioctl(struct sock *sk, int command, int *answer) { return sk->sk_prot->ioctl(sk, command, answer); }
int sdp_sock_clear_tcp_option(struct sock *sk, int name) { int off = 0; return sk->sk_prot->setsockopt(sk, SOL_TCP, name, KERNEL_SOCKPTR(&off), sizeof(off)); }
struct sock *sdp_sock_accept(struct sock *sk, struct proto_accept_arg *arg) { return READ_ONCE(sk->sk_prot)->accept(sk, arg); }
void sdp_sock_graft(struct sock *sk, struct socket *socket) { SOCK_INODE(socket)->i_uid = sk_uid(sk); sock_graft(sk, socket); }
void sdp_module_put(struct module *module) { module_put(module); }
bool sdp_module_try_get(struct module *module) { return try_module_get(module); }
u64 sdp_siphash(const void *data, size_t len, u64 a, u64 b) { siphash_key_t key = {{ a, b }}; return __siphash_unaligned(data, len, &key); }
/* Whether any socket has an option that guards its packets. */
bool sdp_sock_is_protected(struct sock *sk)
{
	struct sock_reuseport *group;
	bool is = rcu_access_pointer(sk->sk_filter);

	guard(rcu)();
	group = rcu_dereference(sk->sk_reuseport_cb);
	is |= group && rcu_access_pointer(group->prog);
#ifdef CONFIG_XFRM
	is |= rcu_access_pointer(sk->sk_policy[0]) || rcu_access_pointer(sk->sk_policy[1]);
#endif
	if (!sk_is_tcp(sk))
		return is;
#ifdef CONFIG_TCP_MD5SIG
	is |= !!rcu_access_pointer(tcp_sk(sk)->md5sig_info);
#endif
#ifdef CONFIG_TCP_AO
	is |= !!rcu_access_pointer(tcp_sk(sk)->ao_info);
#endif
	return is || READ_ONCE(inet_sk(sk)->min_ttl) || (inet6_sk(sk) && READ_ONCE(inet6_sk(sk)->min_hopcount));
}
/* Whether any socket has an option that acts on its packets or reports on them, SO_TIMESTAMP apart. */
bool sdp_sock_uses_packets(struct sock *sk)
{
	struct ip_options_rcu *v4;
	struct ipv6_txoptions *v6;
	bool is = READ_ONCE(sk->sk_max_pacing_rate) != ~0UL || READ_ONCE(sk->sk_tsflags) ||
		  sock_flag(sk, SOCK_RCVTSTAMPNS) || sock_flag(sk, SOCK_TXTIME);

	if (!sk_is_tcp(sk))
		return is;
	guard(rcu)();
	v4 = rcu_dereference(inet_sk(sk)->inet_opt);
	v6 = inet6_sk(sk) ? rcu_dereference(inet6_sk(sk)->opt) : NULL;
	return is || tcp_sk(sk)->repair || READ_ONCE(tcp_sk(sk)->tcp_tx_delay) || (v4 && v4->opt.optlen) ||
	       (v6 && (v6->opt_flen || v6->opt_nflen));
}
GET(sock, bool, reports_arrivals, sock_flag(it, SOCK_RCVTSTAMP))
#ifdef CONFIG_INET_PSP
GET(sock, bool, is_taken, READ_ONCE(it->sk_user_data) || rcu_access_pointer(it->psp_assoc))
#else
GET(sock, bool, is_taken, READ_ONCE(it->sk_user_data))
#endif
GET(sock, s64, rcv_nxt_if_free,
    READ_ONCE(it->sk_state) == TCP_ESTABLISHED && !sdp_sock_is_taken(it) ? (s64)sdp_sock_rcv_nxt(it) : -1)
#ifdef CONFIG_CGROUP_BPF
GET(sock, bool, has_sock_ops, cgroup_bpf_sock_enabled(it, CGROUP_SOCK_OPS))
#else
GET(sock, bool, has_sock_ops, false)
#endif
GET(sock, int, arrival_interface, READ_ONCE(it->sk_rx_dst_ifindex))
GET(request_sock, u64, answered, tcp_rsk(it)->snt_synack)
/* It locks the socket as TCP's timers do, and so sends nothing while a call has it. */
void sdp_sock_try_ack(struct sock *sk)
{
	local_bh_disable();
	bh_lock_sock(sk);
	if (!sock_owned_by_user(sk) && (1 << sk->sk_state) & (TCPF_ESTABLISHED | TCPF_CLOSE_WAIT))
		__tcp_send_ack(sk, tcp_sk(sk)->rcv_nxt, 0);
	bh_unlock_sock(sk);
	local_bh_enable();
}
GET(sock, u32, segs_in, READ_ONCE(tcp_sk(it)->segs_in))
/* The next six need the socket locked. */
DO(sock, shut_read, WRITE_ONCE(it->sk_shutdown, it->sk_shutdown | RCV_SHUTDOWN))
DO(sock, want_space, if (it->sk_socket) set_bit(SOCK_NOSPACE, &it->sk_socket->flags))
/* Queues bytes without regard to the limits of the send buffer, Nagle's rule or a cork. */
int sdp_sock_force_send(struct sock *sk, const void *bytes, size_t len, unsigned int flags)
{
	struct msghdr msg = { .msg_flags = flags | MSG_DONTWAIT | MSG_NOSIGNAL };
	struct kvec vector = { (void *)bytes, len };
	struct tcp_sock *tp = tcp_sk(sk);
	u32 lowat = tp->notsent_lowat;
	int size = sk->sk_sndbuf, sent;
	u8 nonagle = tp->nonagle;
	bool awaits_sigio = sock_flag(sk, SOCK_FASYNC) && test_bit(SOCKWQ_ASYNC_NOSPACE, &sk->sk_wq_raw->flags);

	iov_iter_kvec(&msg.msg_iter, ITER_SOURCE, &vector, 1, len);
	WRITE_ONCE(sk->sk_sndbuf, INT_MAX);
	WRITE_ONCE(tp->notsent_lowat, UINT_MAX);
	tp->nonagle = TCP_NAGLE_OFF;
	sent = tcp_sendmsg_locked(sk, &msg, len);
	if (awaits_sigio)
		sk_set_bit(SOCKWQ_ASYNC_NOSPACE, sk);
	tp->nonagle = nonagle;
	WRITE_ONCE(tp->notsent_lowat, lowat);
	WRITE_ONCE(sk->sk_sndbuf, size);
	return sent;
}
/* Copies queued bytes from a sequence number on, and returns how many. */
size_t sdp_sock_copy_unread(struct sock *sk, u32 seq, void *to, size_t len)
{
	struct sk_buff *skb;
	size_t done = 0;

	skb_queue_walk(&sk->sk_receive_queue, skb) {
		u32 offset = seq + done - TCP_SKB_CB(skb)->seq - !!(TCP_SKB_CB(skb)->tcp_flags & TCPHDR_SYN);
		size_t part = offset < skb->len ? min_t(size_t, skb->len - offset, len - done) : 0;

		if (done == len || (part && skb_copy_bits(skb, offset, to + done, part)))
			break;
		done += part;
	}
	return done;
}
DO(sock, purge_unread, __skb_queue_purge(&it->sk_receive_queue); WRITE_ONCE(tcp_sk(it)->copied_seq, tcp_sk(it)->rcv_nxt))
/* Makes a packet the next to be read. It is charged to a cgroup already, and must not close a window that is promised. */
void sdp_sock_unread(struct sock *sk, struct sk_buff *skb, bool fin)
{
	struct tcp_sock *tp = tcp_sk(sk);

	TCP_SKB_CB(skb)->tcp_flags = fin ? TCPHDR_FIN : 0;
	TCP_SKB_CB(skb)->end_seq = tp->copied_seq;
	TCP_SKB_CB(skb)->seq = tp->copied_seq - skb->len - fin;
	WRITE_ONCE(tp->copied_seq, TCP_SKB_CB(skb)->seq);
	tp->rcvq_space.seq = tp->copied_seq;
	skb->truesize = 0;
	skb_set_owner_r(skb, sk);
	__skb_queue_head(&sk->sk_receive_queue, skb);
}
SET(sock, u32, urg_seq, WRITE_ONCE(tcp_sk(it)->urg_seq, value); tcp_sk(it)->pred_flags = 0)
struct sk_buff *sdp_alloc_zeroed_skb(unsigned int len)
{
	struct sk_buff *skb = alloc_skb(len, (__force gfp_t)SDP_GFP_MAYFAIL);

	if (skb)
		skb_put_zero(skb, len);
	return skb;
}
/* Copies of TCP's protocols that differ only in the address of recvmsg. io_uring asks that before it reads TCP's queue. */
static struct proto proto_copies[2];
static int copied_recvmsg(struct sock *sk, struct msghdr *msg, size_t len, int flags) { return tcp_prot.recvmsg(sk, msg, len, flags); }
void sdp_copy_tcp_protos(void)
{
	proto_copies[0] = tcp_prot;
	proto_copies[1] = tcpv6_prot;
	proto_copies[0].recvmsg = proto_copies[1].recvmsg = copied_recvmsg;
}
void sdp_sock_set_proto_copy(struct sock *sk, bool on)
{
	bool v6 = sk->sk_family == AF_INET6;
	struct proto *own = v6 ? &tcpv6_prot : &tcp_prot;

	if (READ_ONCE(sk->sk_prot) == (on ? own : &proto_copies[v6]))
		WRITE_ONCE(sk->sk_prot, on ? &proto_copies[v6] : own);
	/* A listen that began before its socket had our table goes past it. The children then come here, before they are shared. */
	if (sk->sk_prot_creator == &proto_copies[v6])
		sk->sk_prot_creator = own;
}
struct sock *sdp_lookup_v4(struct net *net, __be32 from, u16 from_port, __be32 to, u16 to_port, int device)
{
	int vrf = l3mdev_master_ifindex_by_index(net, device);

	guard(rcu)();
	return __inet_lookup_established(net, from, htons(from_port), to, to_port, vrf ?: device, vrf ? device : 0);
}
struct sock *sdp_lookup_v6(struct net *net, const struct in6_addr *from, u16 from_port, const struct in6_addr *to, u16 to_port, int device)
{
	int vrf = l3mdev_master_ifindex_by_index(net, device);

	guard(rcu)();
	return __inet6_lookup_established(net, from, htons(from_port), to, to_port, vrf ?: device, vrf ? device : 0);
}
/* TCP's tables of sockets. That of listeners is one for all namespaces. */
#define TABLES(net) (net)->ipv4.tcp_death_row.hashinfo
static struct hlist_nulls_head *chain(struct net *net, bool listeners, u32 bucket)
{
	if (bucket > (listeners ? TABLES(net)->lhash2_mask : TABLES(net)->ehash_mask))
		return NULL;
	return listeners ? &TABLES(net)->lhash2[bucket].nulls_head : &TABLES(net)->ehash[bucket].chain;
}
/* The first bucket from this one on that has any socket, or -1. */
long sdp_net_used_bucket(struct net *net, bool listeners, u32 bucket)
{
	struct hlist_nulls_head *head;

	for (; (head = chain(net, listeners, bucket)); bucket++)
		if (!hlist_nulls_empty(head))
			return bucket;
	return -1;
}
/* Counts a bucket's full sockets that hold their namespace. If there is room for all, they are stored and held. */
size_t sdp_net_hold_bucket(struct net *net, bool listeners, u32 bucket, struct sock **found, size_t room)
{
	struct hlist_nulls_head *head = chain(net, listeners, bucket);
	struct hlist_nulls_node *node;
	size_t count = 0;
	struct sock *sk;

	if (!head)
		return 0;
	guard(spinlock_bh)(listeners ? &TABLES(net)->lhash2[bucket].lock : inet_ehash_lockp(TABLES(net), bucket));
	sk_nulls_for_each(sk, node, head)
		count++;
	if (count > room)
		return count;
	count = 0;
	sk_nulls_for_each(sk, node, head)
		if (sk_fullsock(sk) && sk->sk_net_refcnt && refcount_inc_not_zero(&sk->sk_refcnt))
			found[count++] = sk;
	return count;
}
/* The socket's file, counted, unless it has none or that is being closed. MPTCP orphans a subflow under no lock. */
struct file *sdp_sock_get_file(struct sock *sk)
{
	struct socket *socket;

	guard(rcu)();
	socket = READ_ONCE(sk->sk_socket);
	return socket ? get_file_active(&socket->file) : NULL;
}
/* Locks the socket as its timers do, and fails if a call has it. */
bool sdp_sock_try_lock_briefly(struct sock *sk)
{
	spin_lock_bh(&sk->sk_lock.slock);
	if (!sock_owned_by_user(sk))
		return true;
	spin_unlock_bh(&sk->sk_lock.slock);
	return false;
}
DO(sock, unlock_briefly, spin_unlock_bh(&it->sk_lock.slock))
GET(sock, bool, is_tcp, sk_is_tcp(it))
GET(sock, bool, is_mptcp, sk_is_inet(it) && it->sk_type == SOCK_STREAM && it->sk_protocol == IPPROTO_MPTCP)
GET(sock, bool, has_file, it->sk_socket && READ_ONCE(it->sk_socket->file))
GET(sock, bool, opens_fast, tcp_sk(it)->fastopen_req || tcp_sk(it)->fastopen_connect)
/* The name of the socket's cgroup or of an ancestor, by its level, or null. It lasts while RCU is held. */
const char *sdp_sock_cgroup_name(struct sock *sk, u32 level)
{
#ifdef CONFIG_SOCK_CGROUP_DATA
	struct cgroup *cgroup = sock_cgroup_ptr(&sk->sk_cgrp_data);

	if (cgroup && level <= cgroup->level)
		return rcu_dereference(cgroup->ancestors[level]->kn->name);
#endif
	return NULL;
}
bool sdp_sockets_know_cgroups(void) { return IS_ENABLED(CONFIG_SOCK_CGROUP_DATA); }
/* A probe of the tracepoint inet_sock_set_state, which the kernel does not export by name. */
typedef void (*sdp_state_probe)(void *, const struct sock *, int, int);
#ifdef CONFIG_TRACEPOINTS
static void note_tracepoint(struct tracepoint *it, void *found) { if (!strcmp(it->name, "inet_sock_set_state")) *(void **)found = it; }
int sdp_set_state_probe(sdp_state_probe probe, bool on)
{
	struct tracepoint *found = NULL;

	for_each_kernel_tracepoint(note_tracepoint, &found);
	if (!found)
		return -EOPNOTSUPP;
	return on ? tracepoint_probe_register(found, probe, NULL) : tracepoint_probe_unregister(found, probe, NULL);
}
#else
int sdp_set_state_probe(sdp_state_probe probe, bool on) { return -EOPNOTSUPP; }
#endif
void sdp_wait_for_probes(void) { tracepoint_synchronize_unregister(); }

/* Namespaces and routes. */
DO(net, get, get_net(it))
DO(net, put, put_net(it))
GET(net, struct proc_dir_entry *, proc, it->proc_net)
GET(net, bool, is_initial, net_eq(it, &init_net))
GET(net, bool, is_current, current->nsproxy && net_eq(it, current->nsproxy->net_ns))
GET(net, u32, inode, it->ns.inum)
GET(net, u32, port_range, READ_ONCE(it->ipv4.ip_local_ports.range))
GET(net, bool, binds_v6_only, READ_ONCE(it->ipv6.sysctl.bindv6only))
GET(net, bool, binds_foreign_v4, READ_ONCE(it->ipv4.sysctl_ip_nonlocal_bind))
GET(net, bool, binds_foreign_v6, READ_ONCE(it->ipv6.sysctl.ip_nonlocal_bind))
GET(net, int, keepalive_idle, READ_ONCE(it->ipv4.sysctl_tcp_keepalive_time) / HZ)
GET(net, int, keepalive_interval, READ_ONCE(it->ipv4.sysctl_tcp_keepalive_intvl) / HZ)
GET(net, int, keepalive_count, READ_ONCE(it->ipv4.sysctl_tcp_keepalive_probes))
bool sdp_net_port_is_reserved(struct net *net, u16 port) { return inet_is_local_reserved_port(net, port); }
bool sdp_net_port_is_tcps(struct net *net, u16 port)
{
	struct inet_hashinfo *table = net->ipv4.tcp_death_row.hashinfo;
	struct inet_bind_hashbucket *bucket = &table->bhash[inet_bhashfn(net, port, table->bhash_size)];
	struct inet_bind_bucket *bound;

	guard(spinlock_bh)(&bucket->lock);
	inet_bind_bucket_for_each(bound, &bucket->chain)
		if (net_eq(ib_net(bound), net) && bound->port == port)
			return true;
	return false;
}
bool sdp_net_port_is_privileged(struct net *net, u16 port) { return inet_port_requires_bind_service(net, port); }
bool sdp_net_capable(struct net *net, int capability) { return ns_capable(net->user_ns, capability); }
void *sdp_net_generic(struct net *net, unsigned int id) { return net_generic(net, id); }
struct net *sdp_seq_net(struct seq_file *seq) { return seq_file_net(seq); }
GET(file, bool, is_host_admins, file_ns_capable(it, &init_user_ns, CAP_NET_ADMIN))
void *sdp_seq_data(struct seq_file *seq) { return pde_data(file_inode(seq->file)); }
GET(file, struct seq_file *, seq, it->private_data)
struct net_device *sdp_net_next_device(struct net *net, unsigned long index)
{
	struct net_device *dev;

	guard(rcu)();
	dev = xa_find(&net->dev_by_index, &index, INT_MAX, XA_PRESENT);
	dev_hold(dev);
	return dev;
}
DO(net_device, put, dev_put(it))
GET(net_device, int, index, it->ifindex)
GET(net_device, bool, is_usable, (READ_ONCE(it->flags) & (IFF_UP | IFF_LOOPBACK)) == IFF_UP && netif_carrier_ok(it))
GET(net_device, int, master_index, l3mdev_master_ifindex(it))
GET(net_device, bool, is_vrf, netif_is_l3_master(it))
GET(net_device, bool, has_neighbours, it->type == ARPHRD_ETHER && !(READ_ONCE(it->flags) & IFF_NOARP))
/* Like a card's, the interfaces of L2TP and SLIP have no kind. But no hardware is their parent. */
GET(net_device, const char *, kind, it->rtnl_link_ops ? it->rtnl_link_ops->kind : it->dev.parent ? "" : "virtual")
/* Whether it is the interface with an index, or beneath that. It runs under RCU. */
bool sdp_net_device_is_part_of(struct net_device *dev, int index)
{
	struct net_device *upper = dev_get_by_index_rcu(dev_net_rcu(dev), index);

	return upper && (upper == dev || netdev_has_upper_dev_all_rcu(dev, upper));
}
int sdp_net_device_walk_down(struct net_device *dev, int (*visit)(struct net_device *, struct netdev_nested_priv *))
{
	guard(rcu)();
	return visit(dev, NULL) ?: netdev_walk_all_lower_dev_rcu(dev, visit, &(struct netdev_nested_priv){});
}
struct net *sdp_net_device_net(struct net_device *dev) { guard(rcu)(); return maybe_get_net(dev_net_rcu(dev)); }
__be32 sdp_net_device_ipv4(struct net_device *dev) { return inet_select_addr(dev, 0, RT_SCOPE_LINK); }
int sdp_net_device_ipv6(struct net_device *dev, const struct in6_addr *like, struct in6_addr *found)
{
	return ipv6_dev_get_saddr(dev_net(dev), dev, like, 0, found);
}
GET(net_device, u32, deferral_count, READ_ONCE(it->napi_defer_hard_irqs))
GET(net_device, u64, deferral_nanos, READ_ONCE(it->gro_flush_timeout))
/* A NAPI instance needs an interface, so each lives in a dummy of its own. */
struct sdp_napi {
	struct napi_struct napi;
	void *context;
};
struct napi_struct *sdp_napi_new(int (*poll)(struct napi_struct *, int), void *context, u32 count, u64 nanos)
{
	/* It is everybody's, so the caller's cgroup must neither pay for it nor hold it up. */
	struct mem_cgroup *former = set_active_memcg(root_mem_cgroup);
	struct net_device *dev = alloc_netdev_dummy(sizeof(struct sdp_napi));
	struct sdp_napi *it;

	set_active_memcg(former);
	if (!dev)
		return NULL;
	it = netdev_priv(dev);
	it->context = context;
	dev->napi_defer_hard_irqs = count;
	dev->gro_flush_timeout = nanos;
	/* Its lock is taken under a connection's, which must not be said of a card's. */
	netdev_lockdep_set_classes(dev);
	netif_napi_add(dev, &it->napi, poll);
	napi_enable(&it->napi);
	return &it->napi;
}
void sdp_napi_free(struct napi_struct *napi)
{
	struct net_device *dev = napi->dev;

	napi_disable(napi);
	netif_napi_del(napi);
	/* The last poll starts the timer after it has let go, and only that call has waited for it. */
	hrtimer_cancel(&napi->timer);
	free_netdev(dev);
}
GET(napi_struct, void *, context, container_of(it, struct sdp_napi, napi)->context)
GET(napi_struct, u32, id, it->napi_id)
GET(napi_struct, bool, is_spinning, test_bit(NAPI_STATE_IN_BUSY_POLL, &it->state))
/* ip_route_output_key() would take any address for a neighbour of the interface that it is given. */
bool sdp_net_reaches_v4(struct net *net, int device, __be32 from, __be32 to)
{
	struct flowi4 flow = { .flowi4_iif = LOOPBACK_IFINDEX, .flowi4_oif = device, .daddr = to, .saddr = from };
	struct fib_result found;

	guard(rcu)();
	return !fib_lookup(net, &flow, &found, 0) && FIB_RES_OIF(found) == device;
}
bool sdp_net_reaches_v6(struct net *net, int device, const struct in6_addr *from, const struct in6_addr *to)
{
	struct flowi6 flow = { .flowi6_iif = LOOPBACK_IFINDEX, .flowi6_oif = device, .daddr = *to, .saddr = *from };
	struct dst_entry *route = ip6_route_lookup(net, &flow, NULL, RT6_LOOKUP_F_IFACE | RT6_LOOKUP_F_HAS_SADDR);
	bool reaches;

	scoped_guard(rcu)
		reaches = !route->error && dst_dev_rcu(route)->ifindex == device;
	dst_release(route);
	return reaches;
}
/* These return the type of the route, and fill in the source if it is unspecified. */
int sdp_route_v4(struct sock *sk, __be32 to, __be32 *from, int device)
{
	struct flowi4 flow = { .flowi4_oif = device, .flowi4_mark = READ_ONCE(sk->sk_mark),
			       .flowi4_uid = sk_uid(sk), .daddr = to, .saddr = *from };
	struct rtable *route = ip_route_output_key(sock_net(sk), &flow);
	int type;

	if (IS_ERR(route))
		return PTR_ERR(route);
	*from = flow.saddr;
	type = route->rt_type;
	ip_rt_put(route);
	return type;
}
int sdp_route_v6(struct sock *sk, const struct in6_addr *to, struct in6_addr *from, int device)
{
	struct flowi6 flow = { .flowi6_oif = device, .flowi6_mark = READ_ONCE(sk->sk_mark),
			       .flowi6_uid = sk_uid(sk), .daddr = *to, .saddr = *from };
	struct dst_entry *route = ip6_dst_lookup_flow(sock_net(sk), NULL, &flow, NULL);
	int type;

	if (IS_ERR(route))
		return PTR_ERR(route);
	*from = flow.saddr;
	type = dst_rt6_info(route)->rt6i_flags & RTF_LOCAL ? RTN_LOCAL : RTN_UNICAST;
	dst_release(route);
	return type;
}
/* The route of a flow. Without the socket, nothing of its owner or its options has a say. */
struct dst_entry *sdp_flow_route_v4(struct net *net, struct sock *sk, __be32 from, u16 from_port, __be32 to, u16 to_port,
				    u8 protocol, u8 class, int device)
{
	u8 scope = sk && sock_flag(sk, SOCK_LOCALROUTE) ? RT_SCOPE_LINK : RT_SCOPE_UNIVERSE;
	struct flowi4 flow;

	flowi4_init_output(&flow, device, sk ? READ_ONCE(sk->sk_mark) : 0, class, scope, protocol, 0, to, from,
			   htons(to_port), htons(from_port), sk ? sk_uid(sk) : GLOBAL_ROOT_UID);
	if (!sk)
		return (struct dst_entry *)__ip_route_output_key(net, &flow);
	security_sk_classify_flow(sk, flowi4_to_flowi_common(&flow));
	return (struct dst_entry *)ip_route_output_flow(net, &flow, sk);
}
struct dst_entry *sdp_flow_route_v6(struct net *net, struct sock *sk, const struct in6_addr *from, u16 from_port,
				    const struct in6_addr *to, u16 to_port, u8 protocol, u8 class, int device)
{
	struct flowi6 flow = { .flowi6_oif = device, .flowi6_proto = protocol, .flowlabel = ip6_make_flowinfo(class, 0),
			       .saddr = *from, .daddr = *to, .fl6_sport = htons(from_port), .fl6_dport = htons(to_port) };

	if (!sk)
		return ip6_route_output(net, NULL, &flow);
	flow.flowi6_mark = READ_ONCE(sk->sk_mark);
	flow.flowi6_uid = sk_uid(sk);
	security_sk_classify_flow(sk, flowi6_to_flowi_common(&flow));
	return ip6_dst_lookup_flow(net, sk_is_inet(sk) ? sk : NULL, &flow, NULL);
}
GET(sock, u32, route_generation, rt_genid_ipv4(sock_net(it)) + rt_genid_ipv6(sock_net(it)))
GET(net, bool, has_routing_rules, fib4_has_custom_rules(it) || fib6_has_custom_rules(it))
#ifdef CONFIG_NETFILTER
/* Whether a hook point has any but the security modules' hooks, which choose no route. */
static bool has_rules(const struct nf_hook_entries *entries)
{
	for (int i = 0; entries && i < entries->num_hook_entries; i++) {
		const struct nf_hook_ops *ops = READ_ONCE(nf_hook_entries_get_hook_ops(entries)[i]);

		if (ops->hook_ops_type != NF_HOOK_OP_UNDEFINED ||
		    (ops->priority != NF_IP_PRI_SELINUX_FIRST && ops->priority != NF_IP_PRI_SELINUX_LAST))
			return true;
	}
	return false;
}
#define FILTERS_OUTPUT(hooks) \
	(has_rules(rcu_dereference(hooks[NF_INET_LOCAL_OUT])) || has_rules(rcu_dereference(hooks[NF_INET_POST_ROUTING])))
bool sdp_net_filters_output(struct net *net)
{
	guard(rcu)();
	return FILTERS_OUTPUT(net->nf.hooks_ipv4) || FILTERS_OUTPUT(net->nf.hooks_ipv6);
}
#else
GET(net, bool, filters_output, false)
#endif
GET(dst_entry, u32, mtu, dst_mtu(it))
GET(dst_entry, int, error, it->error)
GET(dst_entry, bool, is_secured, dst_xfrm(it) || it->flags & DST_XFRM_QUEUE)
GET(dst_entry, bool, is_encapsulated, it->lwtstate)
GET(dst_entry, bool, is_local, it->ops->family == AF_INET ? dst_rtable(it)->rt_type == RTN_LOCAL : dst_rt6_info(it)->rt6i_flags & RTF_LOCAL)
int sdp_dst_entry_interface(struct dst_entry *route) { guard(rcu)(); return dst_dev_rcu(route)->ifindex; }
DO(dst_entry, put, dst_release(it))
/* Returns a number that no other present neighbour has, or 0, and copies its link-layer address. */
unsigned long sdp_dst_entry_next_hop(struct dst_entry *route, const void *to, u8 *address)
{
	struct neighbour *hop = dst_neigh_lookup(route, to);

	if (hop) {
		read_lock_bh(&hop->lock);
		memcpy(address, hop->ha, ETH_ALEN);
		read_unlock_bh(&hop->lock);
		neigh_release(hop);
	}
	return (unsigned long)hop;
}

/* Taps, which see a namespace's packets as its drivers get them. */
struct sdp_tap { struct packet_type type; struct rcu_head rcu; };
void sdp_tap_add(struct sdp_tap *tap, struct sock *sk, bool (*skip)(struct packet_type *, struct sock *),
		 int (*see)(struct sk_buff *, struct net_device *, struct packet_type *, struct net_device *))
{
	tap->type = (struct packet_type){ .type = htons(ETH_P_ALL), .af_packet_net = sock_net(sk), .af_packet_priv = sk,
					  .id_match = skip, .func = see };
	dev_add_pack(&tap->type);
}
void sdp_tap_free(struct sdp_tap *tap) { __dev_remove_pack(&tap->type); kfree_rcu(tap, rcu); }
GET(sk_buff, bool, is_outgoing_ip, it->pkt_type == PACKET_OUTGOING && (it->protocol == htons(ETH_P_IP) || it->protocol == htons(ETH_P_IPV6)))
GET(sk_buff, int, network_offset, skb_network_offset(it))
/* Whether a card is to encrypt an outgoing packet, or IPsec would refuse an answer to it in clear. */
bool sdp_sk_buff_is_secured(struct sk_buff *skb)
{
	bool is = secpath_exists(skb) || skb_is_decrypted(skb);

#ifdef CONFIG_XFRM
	is = is || !(__xfrm_check_nopolicy(dev_net_rcu(skb->dev), skb, XFRM_POLICY_IN) ||
		     __xfrm_policy_check(NULL, XFRM_POLICY_IN | (XFRM_POLICY_MASK + 1), skb,
					 skb->protocol == htons(ETH_P_IP) ? AF_INET : AF_INET6));
#endif
	return is;
}

/* Verbs. */
GET(ib_device, const struct ib_device_attr *, attr, &it->attrs)
void sdp_ib_device_name(struct ib_device *device, char *name, size_t size) { data_race(strscpy(name, device->name, size)); }
GET(ib_device, int, vectors, it->num_comp_vectors)
GET(ib_device, bool, is_iwarp, it->node_type == RDMA_NODE_RNIC)
GET(ib_device, enum rdma_driver_id, driver, it->ops.driver_id)
bool sdp_ib_device_has_interface(struct ib_device *device, u32 port, struct net_device *dev)
{
	struct net_device *own = ib_device_get_netdev(device, port);

	dev_put(own);
	return own == dev;
}
GET(ib_pd, u32, local_key, it->local_dma_lkey)
GET(ib_qp, u32, number, it->qp_num)
bool sdp_ib_qp_is_port_down(struct ib_qp *qp)
{
	enum ib_port_state state;

	if (qp->device->node_type != RDMA_NODE_RNIC)
		return !ib_get_cached_port_state(qp->device, qp->port, &state) && state != IB_PORT_ACTIVE;
	/* On iWARP nobody tells the core a queue pair's port, and one without an IPv4 address stays in INIT. */
	return qp->device->phys_port_cnt == 1 && !ib_get_cached_port_state(qp->device, 1, &state) && state == IB_PORT_DOWN;
}
DO(ib_pd, destroy, ib_dealloc_pd(it))
DO(ib_cq, destroy, ib_destroy_cq(it))
DO(ib_qp, destroy, ib_destroy_qp(it))
DO(ib_mr, destroy, ib_dereg_mr(it))
DO(ib_mr, next_key, ib_update_fast_reg_key(it, ib_inc_rkey(it->rkey)))
bool sdp_port_is_roce(struct ib_device *device, u32 port) { return rdma_protocol_roce(device, port); }
bool sdp_port_is_ib(struct ib_device *device, u32 port) { return rdma_protocol_ib(device, port); }
int sdp_poll_cq(struct ib_cq *cq, int most, struct ib_wc *wc) { return ib_poll_cq(cq, most, wc); }
int sdp_arm_cq(struct ib_cq *cq, enum ib_cq_notify_flags flags) { return ib_req_notify_cq(cq, flags); }
int sdp_post_send(struct ib_qp *qp, const struct ib_send_wr *wr) { return ib_post_send(qp, wr, NULL); }
int sdp_post_recv(struct ib_qp *qp, const struct ib_recv_wr *wr) { return ib_post_recv(qp, wr, NULL); }
int sdp_dma_map(struct ib_device *device, void *bytes, size_t len, enum dma_data_direction direction, u64 *address)
{
	*address = ib_dma_map_single(device, bytes, len, direction);
	return ib_dma_mapping_error(device, *address);
}
bool sdp_dma_needs_sync(struct ib_device *device) { return !ib_uses_virt_dma(device) && dma_dev_need_sync(device->dma_device); }
void sdp_dma_unmap(struct ib_device *device, u64 address, size_t len, enum dma_data_direction direction) { ib_dma_unmap_single(device, address, len, direction); }
void sdp_dma_sync_for_device(struct ib_device *device, u64 address, size_t len, enum dma_data_direction direction) { ib_dma_sync_single_for_device(device, address, len, direction); }
int sdp_dma_map_sg(struct ib_device *device, struct scatterlist *sg, int count, enum dma_data_direction direction, unsigned long how) { return ib_dma_map_sg_attrs(device, sg, count, direction, how); }
void sdp_dma_unmap_sg(struct ib_device *device, struct scatterlist *sg, int count, enum dma_data_direction direction, unsigned long how) { ib_dma_unmap_sg_attrs(device, sg, count, direction, how); }
struct net_device *sdp_gid_device(const struct ib_gid_attr *gid)
{
	struct net_device *dev;

	guard(rcu)();
	dev = rdma_read_gid_attr_ndev_rcu(gid);
	if (IS_ERR(dev))
		return NULL;
	dev_hold(dev);
	return dev;
}

/* Tracepoints. */
bool sdp_traces_messages(void) { return trace_sdp_send_enabled() || trace_sdp_receive_enabled(); }
void sdp_trace_send(u64 id, const char *name, u32 len, u16 bufs, u32 mseq, u32 ack) { trace_sdp_send(id, name, len, bufs, mseq, ack); }
void sdp_trace_receive(u64 id, const char *name, u32 len, u16 bufs, u32 mseq, u32 ack) { trace_sdp_receive(id, name, len, bufs, mseq, ack); }
void sdp_trace_state(u64 id, const char *from, const char *to, int error) { trace_sdp_state(id, from, to, error); }
void sdp_trace_move(u64 id, u64 inode, const char *to, const char *cause) { trace_sdp_move(id, inode, to, cause); }
void sdp_trace_failure(u64 id, const char *cause, int code) { trace_sdp_failure(id, cause, code); }

/* UDP sockets. */
typedef void (*sdp_icmp_callback)(struct sock *, struct sk_buff *, int, __be16, u32, u8 *);
FIELD(sock, sdp_sock_callback, on_data, it->sk_data_ready)
SET(sock, sdp_icmp_callback, on_icmp, udp_sk(it)->encap_err_rcv = value; udp_sk(it)->encap_type = 1; udp_tunnel_encap_enable(it))
GET(sock, void *, user_data, it->sk_user_data)
DO(sock, share_callbacks, read_lock_bh(&it->sk_callback_lock))
DO(sock, unshare_callbacks, read_unlock_bh(&it->sk_callback_lock))
DO(sock, count_drop, udp_drops_inc(it))
GET(sock, u32, drops, sk_drops_read(it))
GET(sock, int, unsent, sk_wmem_alloc_get(it))
GET(sock, int, ttl, READ_ONCE(inet_sk(it)->uc_ttl))
GET(sock, int, hop_limit, inet6_sk(it) ? READ_ONCE(inet6_sk(it)->hop_limit) : -1)
GET(sock, bool, stamps_sends, READ_ONCE(it->sk_tsflags) & SOF_TIMESTAMPING_TX_RECORD_MASK)
GET(sock, bool, stamps_arrivals, READ_ONCE(it->sk_flags) & SK_FLAGS_TIMESTAMP)
GET(sock, bool, wants_socket_control, READ_ONCE(it->sk_flags) & (FLAGS_RECV_CMSGS | BIT(SOCK_TIMESTAMP)))
GET(sock, bool, wants_v4_control, inet_cmsg_flags(inet_sk(it)))
GET(sock, bool, wants_v6_control, inet6_sk(it) && inet6_sk(it)->rxopt.all)
GET(sock, bool, wants_v6_address, inet6_sk(it) && inet6_sk(it)->rxopt.bits.rxinfo)
GET(sock, bool, queues_v4_errors, inet_test_bit(RECVERR, it))
GET(sock, bool, queues_v6_errors, inet6_sk(it) && inet6_test_bit(RECVERR6, it))
GET(sock, bool, finds_v6_mtu, inet6_sk(it) && READ_ONCE(inet6_sk(it)->pmtudisc) != IPV6_PMTUDISC_DONT)
bool sdp_icmp_is_fatal(u8 code) { return code <= NR_ICMP_UNREACH && icmp_err_convert[code].fatal; }
GET(msghdr, void *, name, it->msg_name)
FIELD(msghdr, int, name_len, it->msg_namelen)
GET(msghdr, void *, control, it->msg_control)
bool sdp_copy_all_from_msg(struct msghdr *msg, void *to, size_t len) { return copy_from_iter_full(to, len, &msg->msg_iter); }
bool sdp_copy_all_to_msg(struct msghdr *msg, const void *from, size_t len) { return copy_to_iter_full(from, len, &msg->msg_iter); }
void sdp_put_socket_control(struct msghdr *msg, struct sock *sk, struct sk_buff *skb) { sock_recv_cmsgs(msg, sk, skb); }
/* Without the socket, it does not bind a port. */
int sdp_udp_send(struct sock *sk, struct socket *socket, void *name, int name_len, const void *control,
		 size_t control_len, unsigned int flags, const void *bytes, size_t len)
{
	struct msghdr msg = { .msg_name = name, .msg_namelen = name_len, .msg_control = (void *)control,
			      .msg_controllen = control_len, .msg_flags = flags };
	struct kvec vector = { (void *)bytes, len };

	iov_iter_kvec(&msg.msg_iter, ITER_SOURCE, &vector, 1, len);
	return socket ? inet_sendmsg(socket, &msg, len) : sk->sk_prot->sendmsg(sk, &msg, len);
}
bool sdp_udp_takes_v4(struct sock *sk, __be32 from, u16 from_port, __be32 to, u16 to_port, int device)
{
	guard(rcu)();
	return sk == __udp4_lib_lookup(sock_net(sk), from, htons(from_port), to, htons(to_port), device, 0, NULL);
}
bool sdp_udp_takes_v6(struct sock *sk, const struct in6_addr *from, u16 from_port, const struct in6_addr *to, u16 to_port, int device)
{
	guard(rcu)();
	return sk == __udp6_lib_lookup(sock_net(sk), from, htons(from_port), to, htons(to_port), device, 0, NULL);
}

/* Packets. */
s64 sdp_wall_clock(void) { return ktime_get_real(); }
struct sk_buff *sdp_alloc_skb(unsigned int size) { return alloc_skb(size, GFP_KERNEL); }
DO(sk_buff, consume, consume_skb(it))
GET(sk_buff, u32, len, it->len)
GET(sk_buff, int, arrival_interface, it->skb_iif)
GET(sk_buff, u8 *, data, it->data)
GET(sk_buff, u8 *, network_header, skb_network_header(it))
GET(sk_buff, u8 *, transport_header, skb_transport_header(it))
GET(sk_buff, bool, is_ipv6, it->protocol == htons(ETH_P_IPV6))
SET(sk_buff, bool, ipv6, it->protocol = htons(value ? ETH_P_IPV6 : ETH_P_IP))
GET(sk_buff, bool, is_corrupt, udp_lib_checksum_complete(it))
BITFIELD(sk_buff, s64, stamp, it->tstamp)
BITFIELD(sk_buff, int, v4_interface, PKTINFO_SKB_CB(it)->ipi_ifindex)
BITFIELD(sk_buff, __be32, v4_local, PKTINFO_SKB_CB(it)->ipi_spec_dst.s_addr)
BITFIELD(sk_buff, int, v6_interface, IP6CB(it)->iif)
SET(sk_buff, u32, drops, SOCK_SKB_CB(it)->dropcount = value)
bool sdp_skb_may_pull(struct sk_buff *skb, unsigned int len) { return pskb_may_pull(skb, len); }
void sdp_skb_put_network(struct sk_buff *skb, const void *header, unsigned int len) { skb_set_network_header(skb, skb->len); skb_put_data(skb, header, len); }
void sdp_skb_put_transport(struct sk_buff *skb, const void *header, unsigned int len) { skb_set_transport_header(skb, skb->len); skb_put_data(skb, header, len); }

/* Unreliable datagrams. */
DO(ib_ah, destroy, rdma_destroy_ah(it, RDMA_DESTROY_AH_SLEEPABLE))
int sdp_mtu_bytes(u8 mtu) { return ib_mtu_enum_to_int(mtu); }
