//! The passes know a device only by its description, so a back end that nobody has written gets what it asks for.

use hipc_ir::DeviceId;
use hipc_ir::backend::{Backend, Build};
use hipc_ir::lower::{Lowering, Options, Placement};
use hipc_ir::primitive::linear::Matmul;
use hipc_ir::tape::{Verified, Work};
use hipc_kernels::Target;
use hipc_kernels::cuda::Thresholds;

use crate::common::{BLOCK, all_bf16, compile, rows};

fn invented(name: &str, change: impl FnOnce(&mut Backend)) -> Backend {
    let mut backend = Backend { name: name.into(), ..Target::Cpu.backend(Thresholds::default()) };
    change(&mut backend);
    backend
}

fn lowered(devices: &[Backend], placement: Placement) -> Verified {
    let graph = &compile(BLOCK).unwrap();
    let options = &Options { placement, ..Options::default() };
    let build = |device: DeviceId, _: &_| Build {
        backend: devices[device.0].name.clone(),
        source: String::new(),
        geometry: None,
    };
    Lowering { graph, formats: &all_bf16(graph), devices, options }.tape(rows(1), &build).unwrap()
}

fn matmuls(tape: &Verified) -> impl Iterator<Item = &Matmul> {
    tape.kernels.iter().filter_map(|kernel| if let Work::Matmul(matmul) = &kernel.work { Some(matmul) } else { None })
}

#[test]
fn it_fuses_and_overlaps_what_its_description_says() {
    let plain = lowered(&[invented("plain", |backend| backend.matmuls.parts = 1)], Placement::default());
    assert!(matmuls(&plain).all(|matmul| matmul.parts.len() == 1 && matmul.epilogue.is_none()));
    assert!(plain.launches.iter().all(|launch| !launch.overlaps));

    let eager = invented("eager", |backend| {
        backend.overlaps = true;
        backend.matmuls.epilogue_nodes = 8;
    });
    let eager = lowered(&[eager], Placement::default());
    assert!(matmuls(&eager).any(|matmul| matmul.parts.len() == 2 && matmul.epilogue.is_some()));
    assert!(eager.launches[1..].iter().all(|launch| launch.overlaps));
}

#[test]
fn two_devices_of_one_kind_share_kernels_and_send_rows_between_them() {
    let devices = [invented("twin", |_| {}), invented("twin", |_| {})];
    let tape = lowered(&devices, Placement { main_layers: Some(1), ..Placement::default() });
    let on_host = Vec::from_iter(tape.kernels_on(DeviceId(1)));
    assert!(tape.kernels_on(DeviceId::MAIN).any(|kernel| on_host.contains(&kernel)));
    let transfers = tape.launches.iter().filter(|launch| matches!(tape.kernels[launch.kernel].work, Work::Transfer(_)));
    let destinations = Vec::from_iter(transfers.map(|launch| launch.device));
    assert!(!destinations.is_empty() && destinations.iter().all(|&device| device == DeviceId::MAIN));
}
