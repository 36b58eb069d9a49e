"""A QP that is connected to itself writes one half of a buffer into the other, through pyverbs."""

import os
import time

import pyverbs.enums as verbs
from pyverbs.addr import AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, SendWR

HALF = 1 << 20
ACCESS = verbs.IBV_ACCESS_LOCAL_WRITE | verbs.IBV_ACCESS_REMOTE_WRITE

context = Context(name="uroce0")
pd = PD(context)
cq = CQ(context, 4)
qp = QP(pd, QPInitAttr(qp_type=verbs.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(), sq_sig_all=1))
attributes = QPAttr()
attributes.qp_access_flags = ACCESS
attributes.dest_qp_num = qp.qp_num
attributes.ah_attr = AHAttr(is_global=1, gr=GlobalRoute(dgid=context.query_gid(1, 1), sgid_index=1))
qp.to_rts(attributes)

data = os.urandom(HALF)
region = MR(pd, 2 * HALF, ACCESS)
region.write(data, HALF)
request = SendWR(opcode=verbs.IBV_WR_RDMA_WRITE, num_sge=1, sg=[SGE(region.buf, HALF, region.lkey)])
request.set_wr_rdma(region.rkey, region.buf + HALF)
qp.post_send(request)
while not (completions := cq.poll()[1]):
    time.sleep(0.001)
assert completions[0].status == verbs.IBV_WC_SUCCESS
assert region.read(HALF, HALF) == data
print("the halves are equal")
