//! The guest that dies.

use std::io::{Read, Write};
use std::{fs, thread};

use sdp_tests::fixture::{module, pattern, Side, Transport};
use socket2::Socket;

use crate::{await_cue, cue, Service, BLOCK, SEED};

fn serve(service: Service, mut socket: Socket) {
    let mut block = pattern::bytes(SEED, BLOCK);
    socket.write_all(b"!").expect("send");
    loop {
        match service {
            Service::Idle | Service::Deaf => thread::park(),
            Service::Sink => socket.read_exact(&mut block).expect("recv"),
            Service::Source => socket.write_all(&block).expect("send"),
        }
    }
}

pub fn run() -> ! {
    let address = |service| Side::B.address(false, service as u16);
    let tcp = Transport::Tcp.listener_at(Side::B, address(Service::Idle));
    cue("without-module");
    await_cue("refusal-tested");
    drop(tcp);

    module::load();
    for service in Service::ALL {
        let listener = Transport::Sdp.listener_at(Side::B, address(service));
        thread::spawn(move || serve(service, listener.accept().expect("accept").0));
    }
    cue("listening");
    Service::ALL.iter().for_each(|service| await_cue(&service.ready()));

    // A reset at once, with nothing closed or flushed. QEMU ends in place of rebooting.
    cue("dying");
    fs::write("/proc/sysrq-trigger", "b").expect("sysrq");
    unreachable!("the machine has been reset");
}
